package plan

import "reflect"

// Rebound returns a copy of s that uses to(b) in place of each buffer b.
func (s *Step) Rebound(to func(*Buffer) *Buffer) *Step {
	rebind(reflect.ValueOf(&s).Elem(), to)
	return s
}

var planPackage = reflect.TypeFor[Step]().PkgPath()

// rebind replaces v, which is settable, by a copy that shares nothing of this package's with it.
func rebind(v reflect.Value, to func(*Buffer) *Buffer) {
	t := v.Type()
	for t.Kind() == reflect.Pointer || t.Kind() == reflect.Slice || t.Kind() == reflect.Array {
		t = t.Elem()
	}
	if t.PkgPath() != planPackage || v.IsZero() {
		return
	}
	switch v.Kind() {
	case reflect.Pointer:
		if b, ok := reflect.TypeAssert[*Buffer](v); ok {
			v.Set(reflect.ValueOf(to(b)))
			return
		}
		v.Set(rebound(v.Elem(), to).Addr())
	case reflect.Interface:
		v.Set(rebound(v.Elem(), to))
	case reflect.Struct:
		for _, field := range v.Fields() {
			rebind(field, to)
		}
	case reflect.Slice:
		v.Set(reflect.AppendSlice(reflect.Zero(v.Type()), v))
		fallthrough
	case reflect.Array:
		for i := range v.Len() {
			rebind(v.Index(i), to)
		}
	default:
	}
}

func rebound(v reflect.Value, to func(*Buffer) *Buffer) reflect.Value {
	copied := reflect.New(v.Type()).Elem()
	copied.Set(v)
	rebind(copied, to)
	return copied
}
