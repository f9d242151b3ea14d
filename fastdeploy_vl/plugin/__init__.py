"""Serving through FastDeploy 2.6. Only this package imports it, and only when FD_PLUGINS names us."""
