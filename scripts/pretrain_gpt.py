#!/usr/bin/env python3
"""`jaxgpt megatron`, under the name that Megatron's launch scripts call."""

import sys

from jaxgpt.cli import main

if __name__ == "__main__":
    sys.exit(main(["megatron", *sys.argv[1:]]))
