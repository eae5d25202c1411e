import sys

from resumable._tools.cli import main

sys.exit(main())
