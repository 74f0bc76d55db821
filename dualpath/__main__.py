import sys

from dualpath.cli import main

sys.exit(main())
