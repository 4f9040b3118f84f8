"""`make test` runs a fixed part of the slowest tests here, and `make test-course` all of them."""

import os

IS_FULL = os.environ.get("DDPLAB_TEST_COURSE") == "all"
