"""`forward` with one more transport: a class, and a row in the plan.

python -m tests.support.toy ARGS
"""

from forward.model import plan

plan.TRANSPORTS["toy"] = plan.TransportSpec("toy", "the toy", "tests.support.toy_transport:Toy", plan.PODS)

if __name__ == "__main__":
    from forward.cli import main

    main()
