"""Runs in `fastdeploy-vl serve`, before FastDeploy replaces that process. It imports no FastDeploy.

A model and flags come in, and FastDeploy's command line goes out. Start at `command.plan_launch`.
"""
