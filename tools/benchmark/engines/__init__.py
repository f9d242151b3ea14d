"""One adapter per engine. Each is imported only by an interpreter that has its engine."""
