"""The `fastdeploy-vl` command: a command line comes in, and text, files and an exit status go out.

Start at `main.py`, which lists the commands. Each command has a module of its name, and `options.py` has the
flags that they share. Paddle is imported only once a command needs it.
"""
