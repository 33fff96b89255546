"""The datapaths and the engine, in Amaranth, and their Verilog and memory images."""
