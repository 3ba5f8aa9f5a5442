"""The texts and figures behind `torsion why`, `torsion doctor` and the dashboard.

They are worked out when someone asks, and are never stored. A function whose name begins with `why`
returns a clause about the job or node, or an empty text if its reason does not apply.
"""
