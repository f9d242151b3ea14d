"""The embedded engine: continuous batching on one device."""
