"""Runs in the process of FastDeploy's engine, which schedules requests and collects the workers' tokens.

FastDeploy loads `tokens.TokenCollector` there, so start at that.
"""
