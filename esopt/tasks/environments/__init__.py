"""Runs environments, whoever wrote them, and tells their failures from their rewards.

protocol    what an environment must return
hosts       where it runs: inline, or in a worker process (`worker`)
sessions    one episode's calls, with retries
"""
