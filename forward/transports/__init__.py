"""Ways to reach one endpoint. Each fits `interface`, and has a row in `forward.plan`."""
