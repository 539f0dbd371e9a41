"""The one decision on how a pipeline is doing. It has no I/O.

`facts.py` has what is known, and `assessment.assess` turns that into a `Health`. The page, `status`, the HTTP
routes, the metrics and the log only show that result. To report something new, add a fact and a finding.
"""
