"""From models' replies to finished documents and located objects."""
