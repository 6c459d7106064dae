import sys

from polyrail.cli.main import main

sys.exit(main())
