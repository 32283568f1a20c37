import sys

from raydlio.cli.main import main

sys.exit(main())
