"""The ways to reach one endpoint. Each implements `interface`, and has a row in `model/plan.py`."""
