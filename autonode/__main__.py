import sys

from autonode.cli import main

sys.exit(main())
