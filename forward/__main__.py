"""`python -m forward`, for a copy that is not installed, or whose scripts are not on the PATH."""

from forward.cli import main

if __name__ == "__main__":
    main()
