"""Explicit, validating, versioned codecs of everything that is stored."""
