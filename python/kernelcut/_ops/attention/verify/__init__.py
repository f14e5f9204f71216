"""The calls that prove an attention kernel."""
