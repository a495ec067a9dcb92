"""One loader for each kind of checkpoint or live agent. `registry` lists them."""
