// What checks.cu.j2 asks about a kernel's parameters. It comes before the user's code, out of reach of its macros.

struct __half;
struct __nv_bfloat16;

namespace fp4tune_check {

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;
template <class A, class... Others> constexpr bool is_among = (is_same<A, Others> || ...);

template <class T> constexpr bool is_pointer = false;
template <class T> constexpr bool is_pointer<T*> = true;
template <class T> constexpr bool is_read_only = false;
template <class T> constexpr bool is_read_only<const T*> = true;

// A pointer to bytes, words or vectors may point to anything. One to a floating-point type must name the right one.
template <class T, class Element> constexpr bool misreads = false;
template <class T, class Element> constexpr bool misreads<T*, Element> =
    is_among<const T, const float, const double, const __half, const __nv_bfloat16> && !is_same<const T, const Element>;

template <class T> constexpr bool is_integer = is_among<T, bool, char, signed char, unsigned char, short,
    unsigned short, int, unsigned, long, unsigned long, long long, unsigned long long>;

template <class T, long long VALUE> constexpr bool can_hold() {
  if constexpr (is_integer<T>) return (long long)T(VALUE) == VALUE;
  else return true;
}

template <int INDEX, class... Ts> struct Nth { using Type = void; };
template <int INDEX, class T, class... Ts> struct Nth<INDEX, T, Ts...> : Nth<INDEX - 1, Ts...> {};
template <class T, class... Ts> struct Nth<0, T, Ts...> { using Type = T; };

template <int INDEX, class... Ts> typename Nth<INDEX, Ts...>::Type parameter_of(void (*)(Ts...));
template <class... Ts> constexpr int parameter_count(void (*)(Ts...)) { return sizeof...(Ts); }

}  // namespace fp4tune_check
