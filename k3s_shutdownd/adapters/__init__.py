"""One adapter per outside system. Each alone imports its library, and raises our own errors."""
