import pytest

from fp4tune.codegen.cpp import tokens


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("f(a,b);// it's", 'f( a,\n  /* " */ b ) ;'),
        ("A<B<C>> x;", "A<B<C> > x;"),
        ("#define F(x) x + \\\n  1\nint a;", "#define F(x) x + 1  // one\n\nint a;"),
    ],
)
def test_comments_and_layout_do_not_count(one, other):
    assert tokens(one) == tokens(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ('asm("a // b");', 'asm("a // c");'),
        ('asm(R"(" // b\n)");', 'asm(R"(" // c\n)");'),
        ("f('\"'); a; // \"", "f('\"'); b; // \""),
        ("a + +b", "a++ b"),
        ("int a", "inta"),
        ("#define F(x) x", "#define F (x) x"),
        ("#pragma unroll\n1;", "#pragma unroll 1\n;"),
        ("a; // c \\\nb;", "a; // c\nb;"),
    ],
)
def test_what_changes_the_meaning_counts(one, other):
    assert tokens(one) != tokens(other)
