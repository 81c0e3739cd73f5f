"""Images, audio, tokens and chat, in NumPy only."""
