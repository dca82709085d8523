"""The HTTP client for a suspect that is a service."""
