"""Mark a class with nbgrader: ``make marks SUBMISSIONS=folder``.

``submission`` takes the answers out of a student's notebooks, ``course`` puts them through nbgrader
in one short notebook, whose tests call ``trial``, and ``sheet`` writes the gradebook as CSV.
"""
