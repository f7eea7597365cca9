"""`python -m tf_hooks`."""

import sys

from tf_hooks.cli.main import main

sys.exit(main())
