"""Serving through FastDeploy. Only this package imports it, and only when FD_PLUGINS names us.

Each folder holds the code of one process: `launch`, `frontend`, `scheduler` and `worker`. The files beside
them are shared. FastDeploy enters through `entry`, and `releases` lists all that we rely on inside it.
"""
