"""Checks an installation, and the hardware that it runs on."""
