"""The part of launch.sh and job.sh that runs on your own machine."""
