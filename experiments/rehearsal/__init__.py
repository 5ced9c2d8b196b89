"""`scale=rehearsal`: the paper scale's own code on stand-ins for its models, data, sites, judge and analyst.

`sizes` says how far the protocols shrink. An experiment's own `rehearsal.py` supplies what only it needs.
"""
