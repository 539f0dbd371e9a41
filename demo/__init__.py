"""A tour of walferry on throwaway servers: `make demo`."""
