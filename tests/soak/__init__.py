"""`make soak`, and the load and the faulty links that it shares with the end-to-end tests."""
