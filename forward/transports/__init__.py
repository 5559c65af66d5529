"""The ways to reach one endpoint.

Each transport implements a class in `interface.py`, and has a row in the table in `model/plan.py`.
"""
