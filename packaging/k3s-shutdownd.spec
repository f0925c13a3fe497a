# The tree is final: no stripping, no new bytecode, no rewritten shebang.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w3.gzdio

Name: k3s-shutdownd
Version: @version@
Release: 1
Summary: Graceful shutdown for k3s nodes
License: Apache-2.0
Packager: @maintainer@
# The bundled libraries are private: they provide nothing to other packages.
AutoReqProv: no
Requires(post,preun): /usr/bin/python3
Requires: /usr/bin/python3
# RHEL 9's python3 is too old, and the later ones are packages of their own.
Requires: ((python3 >= 3.@oldest@ with python3 < 3.@too_new@) or python3.11 or python3.12 or python3.13)

%description
A daemon that delays power-off until the node is drained: it cordons the
node, stops its pods in order and unmounts their volumes. After boot it
returns the node to service.

%install
mkdir -p "%{buildroot}"
cp -al "@tree@/." "%{buildroot}"

%pre
@functions@
refuse_second_copy
remove_bytecode

%post
@functions@
compile_bytecode
if [ "$1" -eq 1 ]; then after_install; else after_upgrade; fi

%triggerin -- python3
@functions@
after_new_python

%preun
@functions@
if [ "$1" -eq 0 ]; then
    before_removal /usr/bin/k3s-shutdownd
    remove_bytecode
fi

%postun
@functions@
if [ "$1" -eq 0 ]; then after_removal; fi

%files
%defattr(-,root,root,-)
/usr/lib/k3s-shutdownd
%license /usr/share/licenses/k3s-shutdownd
@files@
