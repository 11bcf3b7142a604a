import os
import sys

if __name__ == "__main__":
    # A random.py beside the notebook must not shadow the modules that the kernel needs.
    if sys.path and sys.path[0] in ("", os.getcwd()):
        del sys.path[0]

    from ddpkernel.cli import main

    sys.exit(main())
