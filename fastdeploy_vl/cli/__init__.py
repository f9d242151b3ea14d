"""The `fastdeploy-vl` command. Paddle is imported only once a command needs it."""
