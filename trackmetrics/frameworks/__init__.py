"""Adapters for Lightning, Hugging Face, Accelerate and Ultralytics, each a module that is imported by itself."""
