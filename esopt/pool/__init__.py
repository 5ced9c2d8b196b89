"""Several engines as one, on Ray. Seeds and rewards go out and episodes come back; weights never travel.

cluster     starting Ray, or joining a cluster
worker      the actor, which holds an engine and runs environments
workers        keeping the workers alive and level with the history, and handing them jobs
engine      the workers as an engine and a rollout
shares      cutting a generation into jobs
bundle      a task and the user's code, packed for another machine
"""
