package graph

import (
	"reflect"
	"testing"
)

func TestSameLooksAtEveryAttribute(t *testing.T) {
	var a Attrs
	var vary func(name string, v reflect.Value)
	vary = func(name string, v reflect.Value) {
		switch v.Kind() {
		case reflect.Struct:
			for i := range v.NumField() {
				vary(name+"."+v.Type().Field(i).Name, v.Field(i))
			}
			return
		case reflect.Array:
			vary(name, v.Index(0))
			return
		case reflect.Slice:
			v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		case reflect.Pointer:
			v.Set(reflect.New(v.Type().Elem()))
		case reflect.Interface:
			v.Set(reflect.ValueOf(struct{ HostOp }{}))
		case reflect.Bool:
			v.SetBool(true)
		default:
			v.Set(reflect.ValueOf(1).Convert(v.Type()))
		}
		if a.same(&Attrs{}) || (&Attrs{}).same(&a) {
			t.Errorf("same overlooks %s", name)
		}
		v.SetZero()
	}
	vary("Attrs", reflect.ValueOf(&a).Elem())
}
