/* bprobe aborts on a panic and never unwinds its own stack, so the static binary does without these tables. */
SECTIONS { /DISCARD/ : { *(.eh_frame .gcc_except_table .gcc_except_table.*) } } INSERT AFTER .text;
