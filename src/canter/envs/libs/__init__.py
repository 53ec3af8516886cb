"""One adapter per simulator."""
