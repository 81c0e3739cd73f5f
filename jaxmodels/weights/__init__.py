"""From a name or path to a loaded module."""
