import sys

from pyrobcnn.cli.main import main

sys.exit(main())
