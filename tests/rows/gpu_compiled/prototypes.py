"""Compares prototypes for ctypes with a vendor's header, as a C++ compiler reads that header."""

import ctypes
import subprocess

PROGRAM = """
#include <cstdio>
#include <string>
#include <type_traits>

template <class T>
std::string kind() {
  if constexpr (std::is_pointer_v<T>) {
    using To = std::remove_cv_t<std::remove_pointer_t<T>>;
    if constexpr (std::is_scalar_v<To> && !std::is_same_v<To, char>) return "*" + kind<To>();
    else return "address";
  } else {
    static_assert(std::is_integral_v<T> || std::is_enum_v<T>);
    return (std::is_unsigned_v<T> ? "uint" : "int") + std::to_string(8 * sizeof(T));
  }
}

template <class Result, class... Arguments>
void print(const char* symbol, Result (*)(Arguments...)) {
  puts(((symbol + (" " + kind<Result>())) + ... + (" " + kind<Arguments>())).c_str());
}

// A header may rename a function to a later version of it, which shows in the printed symbol.
#define QUOTE(symbol) #symbol
#define PRINT(function) print(QUOTE(function), decltype(&function)());
"""


def declared(prototypes):
    return [
        " ".join([one.symbol, *map(_kind, (one.result, *one.arguments))])
        for one in prototypes.values()
    ]


def in_header(prototypes, header, flags, folder):
    calls = "".join(f"PRINT({one.symbol})" for one in prototypes.values())
    source, program = folder / "prototypes.cpp", folder / "prototypes"
    source.write_text(f"#include <{header}>\n{PROGRAM}\nint main() {{ {calls} }}")
    subprocess.run(["c++", "-std=c++17", "-w", *flags, source, "-o", program], check=True)
    return subprocess.check_output([program], text=True).splitlines()


def _kind(ctype):
    if ctype in (ctypes.c_void_p, ctypes.c_char_p):
        return "address"
    if issubclass(ctype, ctypes._Pointer):
        return "*" + _kind(ctype._type_)
    return f"{'int' if ctype(-1).value < 0 else 'uint'}{8 * ctypes.sizeof(ctype)}"
