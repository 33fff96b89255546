// Checks {{ engine }} against the integer reference, on the layer {{ name }}.
// In this folder: iverilog -o testbench engine.v testbench.v && vvp testbench
// Or, faster for a large layer: verilator --binary --top-module testbench *.v && obj_dir/Vtestbench
// Each stream pauses at random in 1 cycle of 4. With +steady none does.
module testbench;
  reg clk = 0, rst = 1;
  reg steady;
  integer cycles = 0, checked = 0, errors = 0;
  initial steady = $test$plusargs("steady") != 0;
  always #1 clk = ~clk;

{% for stream in streams %}
{% set s = stream.name %}
  reg [{{ stream.stored_bits - 1 }}:0] {{ s }} [0:{{ stream.words - 1 }}];
  initial $readmemh("{{ s }}.hex", {{ s }});
  integer {{ s }}_sent = 0;
  reg {{ s }}_offered = 0;
  wire {{ s }}_ready;
  wire {{ s }}_valid = {{ s }}_offered && {{ s }}_sent < {{ stream.words * stream.repeats }};
  wire [{{ stream.bits - 1 }}:0] {{ s }}_payload =
    {{ s }}_valid ? {{ s }}[{{ s }}_sent % {{ stream.words }}][{{ stream.bits - 1 }}:0] : ~0;
  always @(posedge clk) if (!rst) begin
    if ({{ s }}_valid && {{ s }}_ready) {{ s }}_sent <= {{ s }}_sent + 1;
    if (!{{ s }}_valid || {{ s }}_ready) {{ s }}_offered <= steady || $random % 4 != 0;
  end

{% endfor %}
  reg [{{ results.bits - 1 }}:0] results [0:{{ results.words - 1 }}];
  initial $readmemh("results.hex", results);
  reg results_ready = 0;
  wire results_valid;
  wire [{{ results.bits - 1 }}:0] results_payload;

  {{ engine }} engine (
    .clk(clk), .rst(rst),
{% for port, bits, value in settings %}
    .{{ port }}({{ bits }}'d{{ value }}),
{% endfor %}
{% for stream in streams + [results] %}
{% set s = stream.name %}
    .{{ s }}__valid({{ s }}_valid), .{{ s }}__ready({{ s }}_ready), .{{ s }}__payload({{ s }}_payload){{ "" if loop.last else "," }}
{% endfor %}
  );

  always @(posedge clk) begin
    rst <= 0;
    cycles <= cycles + 1;
    results_ready <= steady || $random % 4 != 0;
    if (results_valid && results_ready) begin
      if (results_payload !== results[checked]) begin
        $display("result %0d is %0d, not %0d", checked, $signed(results_payload), $signed(results[checked]));
        errors <= errors + 1;
      end
      checked <= checked + 1;
    end
    if (checked == {{ results.words }}) begin
      if (errors != 0) $fatal(1, "FAIL: %0d of %0d results differ", errors, checked);
      else $display("PASS: %0d results in %0d cycles", checked, cycles);
      $finish;
    end
    if (cycles > {{ patience }}) $fatal(1, "FAIL: the engine stalled after %0d results", checked);
  end
endmodule
