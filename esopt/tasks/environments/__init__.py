"""Runs environments, whoever wrote them, and tells their failures from their rewards.

protocol    what an environment must return
hosts       where it runs: inline, or in a worker process (`worker`)
code        the user's own modules, and their hash
sessions    one episode's calls, with retries
"""
