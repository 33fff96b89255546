// Counts the edges on each net of a mapped core, glitches included. It also samples each net in both
// halves of every cycle.
module switching;
  reg clk = 0;
  reg [{{ driven | length - 1 }}:0] inputs = 0, stimulus [0:{{ cycles - 1 }}];
  integer edges [0:{{ nets | max }}];
  integer cycle, net, report;

  // A cell's output is i<net>. Its net follows after the cell's delay, which swallows shorter pulses.
{% for net in nets %}
  wire n{{ net }}, i{{ net }};
  always @(n{{ net }}) edges[{{ net }}] = edges[{{ net }}] + 1;
{% endfor %}
  assign n{{ clock }} = clk;
{% for net in driven %}
  assign n{{ net }} = inputs[{{ loop.index0 }}];
{% endfor %}
{% for net, rise, fall in delays %}
  assign #({{ rise }}, {{ fall }}) n{{ net }} = i{{ net }};
{% endfor %}
{% for kind, pins in instances %}
  {{ kind }} g{{ loop.index }} ({{ pins }});
{% endfor %}

  // In short pieces, as Icarus takes quadratic time over a concatenation.
  task sample_levels;
    begin
      $fwrite(report, "levels ");
{% for piece in nets | batch(64) %}
      $fwrite(report, "%b", {n{{ piece | join(", n") }}});
{% endfor %}
      $fwrite(report, "\n");
    end
  endtask

  initial begin
    $readmemh("stimulus.hex", stimulus);
    report = $fopen("report.txt");
    for (cycle = 0; cycle < {{ cycles }}; cycle = cycle + 1) begin
      if (cycle == {{ warm_up }}) for (net = 0; net <= {{ nets | max }}; net = net + 1) edges[net] = 0;
      inputs = stimulus[cycle];
      #{{ half_period }} sample_levels;
      clk = 1;
      #{{ half_period }} sample_levels;
      clk = 0;
      #1 $fdisplay(report, "totals %h", { {{- totals | reverse | join(", ") -}} });
    end
    for (net = 0; net <= {{ nets | max }}; net = net + 1) $fdisplay(report, "edges %0d", edges[net]);
    $fclose(report);
  end
endmodule

module clock_gate (input clock, input enable, output out);
  reg enabled = 0;
  always @* if (!clock) enabled = enable;
  assign out = clock & enabled;
endmodule
