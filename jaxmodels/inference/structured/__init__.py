"""Holds a reply to a JSON schema or to a tool's call, by masking the tokens that a grammar forbids."""
