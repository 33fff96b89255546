// Yosys techmaps that give the operands and the result of each operator one width.

(* techmap_celltype = "$add $sub $mul $and $or $xor $eq $ne $lt $gt $shift $shr $sshr" *)
module widen (A, B, Y);
  parameter A_SIGNED = 0, B_SIGNED = 0, A_WIDTH = 1, B_WIDTH = 1, Y_WIDTH = 1;
  parameter _TECHMAP_CELLTYPE_ = "";
  localparam TYPE = _TECHMAP_CELLTYPE_;
  localparam SHIFTS = TYPE == "$shift" || TYPE == "$shr" || TYPE == "$sshr";
  localparam COMPARES = TYPE == "$eq" || TYPE == "$ne" || TYPE == "$lt" || TYPE == "$gt";
  localparam OPERANDS = SHIFTS || A_WIDTH > B_WIDTH ? A_WIDTH : B_WIDTH;
  localparam A_NEW = OPERANDS > Y_WIDTH ? OPERANDS : Y_WIDTH;
  localparam B_NEW = SHIFTS ? B_WIDTH : A_NEW;
  localparam Y_NEW = COMPARES ? Y_WIDTH : A_NEW;

  (* force_downto *) input [A_WIDTH-1:0] A;
  (* force_downto *) input [B_WIDTH-1:0] B;
  output [Y_WIDTH-1:0] Y;
  wire _TECHMAP_FAIL_ = A_WIDTH == A_NEW && B_WIDTH == B_NEW && Y_WIDTH == Y_NEW;

  wire [A_NEW-1:0] a;
  wire [B_NEW-1:0] b;
  wire [Y_NEW-1:0] y;
  if (A_SIGNED) assign a = $signed(A); else assign a = A;
  if (B_SIGNED) assign b = $signed(B); else assign b = B;
  assign Y = y;

  (* techmap_chtype = TYPE *)
  _TECHMAP_PLACEHOLDER_ #(
    .A_SIGNED(A_SIGNED), .B_SIGNED(B_SIGNED), .A_WIDTH(A_NEW), .B_WIDTH(B_NEW), .Y_WIDTH(Y_NEW)
  ) operator (.A(a), .B(b), .Y(y));
endmodule
