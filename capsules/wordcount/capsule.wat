;; Counts the lines, words, characters and bytes of its input. `make wasm` builds capsule.wasm from this.
(component
  (core module $counter
    (memory (export "memory") 1)
    ;; 0: the result record. 64: the labels. 256: the answer. 1024: the input.
    (data (i32.const 64) "{\"lines\": , \"words\": , \"characters\": , \"bytes\": }")
    (global $free (mut i32) (i32.const 1024))
    (global $end (mut i32) (i32.const 256))

    ;; An instance serves one call, so nothing is ever freed.
    (func (export "realloc") (param i32 i32 i32) (param $size i32) (result i32)
      (drop (memory.grow (i32.add (i32.shr_u (local.get $size) (i32.const 16)) (i32.const 1))))
      (global.get $free)
      (global.set $free (i32.add (global.get $free) (local.get $size))))

    (func $label (param $from i32) (param $length i32)
      (memory.copy (global.get $end) (local.get $from) (local.get $length))
      (global.set $end (i32.add (global.get $end) (local.get $length))))

    (func $number (param $n i32)
      (if (i32.ge_u (local.get $n) (i32.const 10))
        (then (call $number (i32.div_u (local.get $n) (i32.const 10)))))
      (i32.store8 (global.get $end) (i32.add (i32.const 48) (i32.rem_u (local.get $n) (i32.const 10))))
      (global.set $end (i32.add (global.get $end) (i32.const 1))))

    (func (export "run") (param i32) (param $text i32) (param $bytes i32) (param i32 i32 i32) (result i32)
      (local $at i32) (local $byte i32) (local $letter i32) (local $in_word i32)
      (local $lines i32) (local $words i32) (local $characters i32)
      (block $done
        (loop $next
          (br_if $done (i32.ge_u (local.get $at) (local.get $bytes)))
          (local.set $byte (i32.load8_u (i32.add (local.get $text) (local.get $at))))
          (local.set $at (i32.add (local.get $at) (i32.const 1)))
          ;; The last line counts even without a newline.
          (local.set $lines (i32.add (local.get $lines)
            (i32.or (i32.eq (local.get $byte) (i32.const 10)) (i32.eq (local.get $at) (local.get $bytes)))))
          ;; In UTF-8, every byte but 10xxxxxx starts a character.
          (local.set $characters (i32.add (local.get $characters)
            (i32.ne (i32.and (local.get $byte) (i32.const 0xC0)) (i32.const 0x80))))
          (local.set $letter (i32.gt_u (local.get $byte) (i32.const 32)))
          (local.set $words (i32.add (local.get $words) (i32.gt_u (local.get $letter) (local.get $in_word))))
          (local.set $in_word (local.get $letter))
          (br $next)))
      (call $label (i32.const 64) (i32.const 10)) (call $number (local.get $lines))
      (call $label (i32.const 74) (i32.const 11)) (call $number (local.get $words))
      (call $label (i32.const 85) (i32.const 16)) (call $number (local.get $characters))
      (call $label (i32.const 101) (i32.const 11)) (call $number (local.get $bytes))
      (call $label (i32.const 112) (i32.const 1))
      ;; Zeroes already say `passed` and leave the other fields out; `data` is at 16.
      (i32.store8 (i32.const 16) (i32.const 1))
      (i32.store (i32.const 20) (i32.const 256))
      (i32.store (i32.const 24) (i32.sub (global.get $end) (i32.const 256)))
      (i32.const 0)))
  (core instance $counter (instantiate $counter))

  (type $status (enum "passed" "failed" "error"))
  (type $input (record (field "data" (option string)) (field "log-path" (option string))))
  (type $result (record
    (field "status" $status) (field "summary" (option string)) (field "data" (option string))
    (field "data-path" (option string)) (field "truncated" bool) (field "metadata" (list (tuple string string)))))
  (func $run (param "input" $input) (result $result)
    (canon lift (core func $counter "run")
      (memory (core memory $counter "memory")) (realloc (core func $counter "realloc"))))
  (instance $tool
    (export "status" (type $status))
    (export "tool-input" (type $input))
    (export "tool-result" (type $result))
    (export "run" (func $run)))
  (export "murmur:tool/run@0.1.0" (instance $tool)))
